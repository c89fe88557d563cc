from dragonrt.cli import main

main()
