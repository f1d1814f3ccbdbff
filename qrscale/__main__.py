from qrscale.cli import main

main()
