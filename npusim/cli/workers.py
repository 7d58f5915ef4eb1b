"""What `tune` and `sweep` share: the workers and the journal."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npusim.cli.options import count
from npusim.errors import NpusimError
from npusim.explore.journal import Journal, open_journal
from npusim.explore.pool import open_pool


def add_workers(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--workers", type=count, metavar="N", help="local processes (default: one for each core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")


@contextmanager
def start_workers(args: argparse.Namespace, output: Path | None) -> Iterator[Journal]:
    """The journal lies beside the output. If that is no ordinary file, it lies in the working directory."""
    if output is None or (output.exists() and not output.is_file()) or output.is_symlink():
        output = Path(Path(args.file).stem)
    path = output.with_name(f"{output.name}.journal")
    with open_pool(args.workers, args.scheduler) as pool, open_journal(pool, path) as journal:
        try:
            yield journal
        except KeyboardInterrupt:
            print(f"Finished points are kept in {path}. Run the same command again to resume.", file=sys.stderr)
            raise
        except NpusimError:
            if not path.stat().st_size:
                path.unlink()
            raise
        if journal.resumed:
            print(f"Resumed: {journal.resumed:,} finished points came from {path}.", file=sys.stderr)
