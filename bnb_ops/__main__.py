from bnb_ops_switch.cli import main

main()
