from rollbackd.cli import main

main()
