"""An independent reader and writer of `tf.train.Example` in TFRecord, from Google's protobuf and CRC-32C libraries."""

import struct

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_DEFINITION = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT PACKING } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 PACKING } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
}
message_type {
  name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def _example_class(packed):
    pool, definition = descriptor_pool.DescriptorPool(), _DEFINITION.replace("PACKING", f"options {{packed: {packed}}}")
    pool.Add(text_format.Parse(definition, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example, UnpackedExample = _example_class("true"), _example_class("false")
_KINDS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def serialized(row, kinds=(), message=Example):
    """Return a row as a message. `kinds` has the type of each column whose list may be empty."""
    example = message()
    for name, value in row.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            listed = getattr(example.features.feature[name], _KINDS[kinds[name] if name in kinds else type(values[0])])
            listed.SetInParent()
            listed.value.extend(values)
    return example.SerializeToString()


def parsed(message):
    features = Example.FromString(message).features.feature
    kinds = {name: each.WhichOneof("kind") for name, each in features.items()}
    return {name: kind and list(getattr(features[name], kind).value) for name, kind in kinds.items()}


def _checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(messages):
    heads = ((struct.pack("<Q", len(message)), message) for message in messages)
    return b"".join(head + _checksum(head) + message + _checksum(message) for head, message in heads)


def unframed(content):
    messages, at = [], 0
    while at < len(content):
        (size,) = struct.unpack_from("<Q", content, at)
        messages.append(content[at + 12 : at + 12 + size])
        at += size + 16
    assert framed(messages) == content
    return messages
