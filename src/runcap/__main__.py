from runcap.cli import main

main()
