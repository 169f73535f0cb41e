"""Entry point of `python -m latentlang`."""

from latentlang.cli.main import main

if __name__ == "__main__":
    main()
