from flowzoo.cli.main import main

main()
