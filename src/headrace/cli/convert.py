"""`headrace convert`."""

import argparse

from headrace.cli.arguments import add_record_arguments, add_run_arguments, positive, record_options, run_options
from headrace.errors import UsageError
from headrace.units import parse_size

SUMMARY = "Write records as Parquet, Arrow, ArrayRecord, tars or TFRecord. Run again, it does only what is left."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT [INPUT ...] OUTPUT [options]"
    parser.add_argument(
        "paths",
        metavar="INPUT ... OUTPUT",
        nargs="+",
        help="each input is a file, a folder or a pattern; the output is x.parquet, x.arrow, x.array_record, x.tar or "
        "x.tfrecord, and with {shard} in its name it is several files",
    )
    parser.add_argument("--columns", metavar="A,B", type=lambda text: text.split(","), help="default: all")
    add_record_arguments(parser)
    parser.add_argument("--shuffle", metavar="SEED", type=int, help="write the rows in a shuffled order")
    parser.add_argument("--shard-size", metavar="SIZE", help="before compression (default: 512MB)")
    parser.add_argument("--tasks", metavar="N", type=positive, help="for machines to share (default: one for 8 MB)")
    add_run_arguments(parser)


def run(given: argparse.Namespace) -> int:
    from headrace.api.records import records
    from headrace.tables.writing import write

    *inputs, output = given.paths
    if not inputs:
        raise UsageError("Name an OUTPUT after the input.")
    pipeline = records(inputs, given.columns, **record_options(given))
    if given.shuffle is not None:
        pipeline = pipeline.shuffle(given.shuffle)
    shard_bytes = None if given.shard_size is None else parse_size(given.shard_size, "--shard-size")
    report = write(pipeline._logical_plan, output, shard_bytes, run_options(given), given.tasks)
    print(report.to_json() if given.json else report)
    return 0
