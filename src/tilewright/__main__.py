from tilewright.api.cli.main import main

main()
