from oslo.cli import main

main()
