from trainer.rehearse.command import main

if __name__ == "__main__":
    main()
