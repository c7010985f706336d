from trtkit.cli import main

main()
