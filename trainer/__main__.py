import signal
import sys

if __name__ == "__main__":
    try:
        from trainer.cli import main  # Even this import takes long enough for a Ctrl-C.

        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
