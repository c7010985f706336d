// A click on a heading sorts its table: numbers largest first, text from A, and the other way on a second click.
for (const heading of document.querySelectorAll("thead th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const numeric = heading.classList.contains("number");
    const before = heading.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");

    const key = (row) => {
      const cell = row.cells[heading.cellIndex];
      if (!numeric) return cell.textContent;
      const value = Number(cell.dataset.sort ?? "-Infinity");
      // Python's "nan" and "inf" sort as the largest, since they are the worst.
      return Number.isNaN(value) ? Infinity : value;
    };
    const text = new Intl.Collator(undefined, { numeric: true });
    const compare = numeric ? (a, b) => (a > b) - (a < b) : text.compare;
    const rows = Array.from(body.rows, (row) => [key(row), row]);
    rows.sort(([a], [b]) => (descending ? compare(b, a) : compare(a, b)));
    for (const [, row] of rows) body.append(row);
  });
}
