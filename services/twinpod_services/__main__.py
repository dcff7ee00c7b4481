from twinpod_services.cli import main

main()
