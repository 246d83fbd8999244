"""The built-in record formats, each in one file or folder, and the search for the files that a source names.

`discovery.py` turns what the user gave `records` into files and their format. The format then opens those files, which
it sees as `ByteSource`s. `npy.py` is the shortest to read, and `tables/record_format.py` says what a format provides.
"""

from headrace.formats.archives.tar import Tar
from headrace.formats.archives.zip import Zip
from headrace.formats.arrayrecord import ArrayRecord
from headrace.formats.arrow import Arrow
from headrace.formats.example_records import ExampleRecords
from headrace.formats.hdf5 import Hdf5
from headrace.formats.npy import Npy
from headrace.formats.parquet import Parquet
from headrace.formats.text import Csv, JsonLines, PlainText
from headrace.formats.tfrecord import TFRecord
from headrace.formats.tokens import Tokens
from headrace.formats.zarr import Zarr

# The first that claims a name has it: Zarr's zarr.json and x.zarr.zip are not JSON Lines or a zip of samples.
BUILT_IN = (
    *(Parquet(), Arrow(), ArrayRecord(), Zarr(), JsonLines(), Csv(), PlainText(), Npy(), Tokens()),
    *(TFRecord(), ExampleRecords(), Hdf5(), Tar(), Zip()),
)
