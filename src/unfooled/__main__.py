from unfooled.cli import main

main()
