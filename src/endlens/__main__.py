from endlens.cli import main

main()
