from gputrim.cli.main import main

main()
