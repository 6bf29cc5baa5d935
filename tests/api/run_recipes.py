"""Runs cookbook recipes one after another, so that they share their imports. Each argument is one command line."""

import runpy
import shlex
import sys

from tinker_cookbook.utils import cost_estimation

cost_estimation._pricing_fetched = True  # The trainers would fetch a price list from the vendor's site.

for command in sys.argv[1:]:
    sys.argv = shlex.split(command)
    runpy.run_module(f"tinker_cookbook.recipes.{sys.argv[0]}", run_name="__main__")
