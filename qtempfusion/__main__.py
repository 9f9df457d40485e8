"""`python -m qtempfusion` is `qtf`."""

from qtempfusion.cli import main

main()
