from tt_ext.cli import main

main()
