"""vLLM's import path for its argument parser."""

from tokenmill.utils.flag_parser import FlagParser

FlexibleArgumentParser = FlagParser
