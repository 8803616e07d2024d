from jagline.trainer.cli.app import main

main()
