"""The channel: any object goes in at one process and comes out at another, and arrays travel through shared memory.

    Sender --> pickling --> a send link ===> a receive link --> pickling --> Receiver

Start with `channel.py`. `handshake.py` chooses the links: those of `shared.py`, which keep their data in an arena
(`arena.py`), or else those of `stream.py`, which need only a socket.
"""
