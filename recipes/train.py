"""Train a recipe under Composer's launcher: composer recipes/train.py RECIPE.yaml [key=value ...]"""

import sys

from liger_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
