from blockzoo.cli import main

main()
