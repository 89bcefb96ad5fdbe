"""What every command shares: where it prints, and how it fails."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from recbole_h2o.errors import UserError, is_out_of_memory_error

# Markup is off because names from users' data must stay text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


@contextmanager
def report_errors() -> Iterator[None]:
    """Turn what users can fix into one line and a non-zero exit."""
    try:
        yield
    except UserError as error:
        err.print(f"error: {error}")
        sys.exit(2)
    except BrokenPipeError:
        sys.exit(141)
    except OSError as error:
        advice = " Free some space and run the same command again." if error.errno == errno.ENOSPC else ""
        err.print(f"error: {error}.{advice}")
        sys.exit(1)
    except KeyboardInterrupt:
        err.print("Interrupted. Finished work is kept: run the same command to go on.")
        sys.exit(130)
    except Exception as error:
        if not is_out_of_memory_error(error):
            raise
        err.print(
            f"error: Out of memory ({str(error).strip() or 'no detail'}). Finished work is kept. "
            "Free some memory, or use less data or a smaller model, and run the command again."
        )
        sys.exit(1)
