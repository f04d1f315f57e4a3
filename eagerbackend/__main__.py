import sys

from eagerbackend._core import system


def main() -> int | str:
    if system.REFUSAL:
        return system.REFUSAL

    from eagerbackend import _cli

    return _cli.main()


if __name__ == "__main__":
    sys.exit(main())
