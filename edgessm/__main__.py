from edgessm.cli import main

main()
