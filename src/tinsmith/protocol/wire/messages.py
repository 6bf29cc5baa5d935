"""The classes of `messages.proto`.

They are built on import, because the code that protoc generates refuses to load under an older protobuf runtime.
"""

import re
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any
"""An instance of one of these classes."""
Field = descriptor_pb2.FieldDescriptorProto


def _compile(source: str) -> descriptor_pool.DescriptorPool:
    """Understands flat messages whose fields are scalars or messages, repeated or not."""
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", package="tinsmith", syntax="proto3")
    without_comments = re.sub("//.*", "", source)
    for title, body in re.findall(r"message (\w+) \{(.*?)\}", without_comments, re.DOTALL):
        message = file.message_type.add(name=title)
        for declaration in body.split(";")[:-1]:
            *repeated, kind, name, _, number = declaration.split()
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind.islower():
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
            else:
                field.type = Field.TYPE_MESSAGE
                field.type_name = f".tinsmith.{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _compile(resources.files("tinsmith.protocol.wire").joinpath("messages.proto").read_text())


def _class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tinsmith.{name}"))


Tensor = _class("Tensor")
PassRequest = _class("PassRequest")
PassResult = _class("PassResult")
SampleResult = _class("SampleResult")
