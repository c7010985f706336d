"""Fetching what a model needs from the Hugging Face hub, into the hub's own cache."""

import logging
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.names import suggest
from trtkit.core.serialization import digest_of, read_json, restore, to_json
from trtkit.sources.layout import choose_graph, configuration_files, export_weights
from trtkit.sources.store import models_folder
from trtkit.spec.models import HubName

log = logging.getLogger(__name__)

_PATIENCE = 10  # seconds to wait for the hub before the last download is used, as huggingface_hub's own default


@dataclass(frozen=True)
class Download:
    """The `files` of one `commit` that are in `folder`. `graph` is the ONNX file among them, if there is one."""

    commit: str
    folder: str
    files: tuple[str, ...]
    graph: str | None


def download(name: HubName) -> Download:
    """Return the revision that the hub has now or, if it cannot be asked, the one that was last downloaded."""
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise UnsupportedError(f"{name} needs huggingface_hub. Run `pip install huggingface_hub`.") from error
    note = models_folder() / "hub" / f"{digest_of(name)[:24]}.json"
    last = _last(note)
    try:
        info = hub.model_info(name.repository, revision=name.revision, timeout=_PATIENCE)
    except Exception as error:  # its own errors, and those of its HTTP client
        if not (last := last or _in_hub_cache(hub, name)):
            raise _explained(name, error) from error
        log.info("The hub does not answer for %s, so revision %s from the cache is used.", name, last.commit[:8])
        return last
    if last and last.commit == info.sha:
        return last
    new = _fetch(hub, name, info.sha, [each.rfilename for each in info.siblings or ()])
    with suppress(TrtkitError):  # a read-only cache costs only the use offline
        files.write(note, to_json(new))
    return new


def _last(note: Path) -> Download | None:
    with suppress(InputError, ValueError):
        last = restore(Download, read_json(note))
        if all(Path(last.folder, file).is_file() for file in last.files):
            return last
    return None


def _in_hub_cache(hub: Any, name: HubName) -> Download | None:
    """Return what another program has downloaded, if that is a model."""
    with suppress(InputError, ValueError):
        known = name.file or "config.json"
        if isinstance(found := hub.try_to_load_from_cache(name.repository, known, revision=name.revision), str):
            folder = Path(found).parents[known.count("/")]
            there = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            graph, wanted = _wanted(name, there)
            return Download(folder.name, str(folder), tuple(wanted), graph)
    return None


def _wanted(name: HubName, listed: list[str]) -> tuple[str | None, list[str]]:
    """Return the ONNX file, if any, and all the files to fetch but its external data."""
    if name.file and name.file not in listed:
        graphs = [file for file in listed if file.endswith(".onnx")]
        raise InputError(f"{name} has no file {name.file}. {suggest(name.file, graphs)}")
    graph = name.file or choose_graph(listed, str(name))
    return graph, [*configuration_files(listed, graph), *([graph] if graph else export_weights(listed, str(name)))]


def _fetch(hub: Any, name: HubName, commit: str, listed: list[str]) -> Download:
    def fetch(file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(name.repository, file, revision=commit))
        except Exception as error:
            raise _explained(name, error) from error

    graph, wanted = _wanted(name, listed)
    log.info("Fetching %s of %s, revision %s.", graph or "the weights", name, commit[:8])
    paths = [fetch(file) for file in wanted]
    folder = paths[0].parents[wanted[0].count("/")]
    if graph:
        from trtkit.graph.load import data_locations

        places = (posixpath.join(posixpath.dirname(graph), each) for each in data_locations(folder / graph))
        for file in filter(listed.__contains__, map(posixpath.normpath, places)):
            fetch(file)
            wanted.append(file)
    return Download(commit, str(folder), tuple(wanted), graph)


def _explained(name: HubName, error: Exception) -> TrtkitError:
    from huggingface_hub import errors

    # A failed download wraps the server's answer in an error about the cache.
    for cause in filter(None, (error, error.__cause__)):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return InputError(
                f"{name} is gated. Ask for access at https://huggingface.co/{name.repository}, and then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return InputError(
                f"hf://{name.repository} has no revision '{name.revision}'. Give a branch, tag or commit."
            )
        if status in (401, 403, 404) or isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return InputError(
                f"The hub does not give {name}. Check the name. If it is private, run `hf auth login` or set HF_TOKEN."
            )
    reason = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
    return TrtkitError(f"Cannot download {name}, and it is not in the cache: {reason}. Try again, or give its folder.")
