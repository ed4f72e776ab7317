"""lm-eval's own command line, with the model `blockzoo` registered. lm-eval has no entry point for plug-ins."""

import logging
import sys

from lm_eval.__main__ import cli_evaluate
from lm_eval.utils import setup_logging

from blockzoo.errors import BlockzooError


def main() -> None:
    setup_logging()
    ours = logging.getLogger("blockzoo")
    theirs = logging.getLogger("lm_eval")
    ours.handlers = theirs.handlers
    ours.propagate = False
    ours.setLevel(theirs.level)
    try:
        cli_evaluate()
    except BlockzooError as error:
        ours.error("%s", error)
        sys.exit(2)


if __name__ == "__main__":
    main()
