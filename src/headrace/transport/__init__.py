"""The channel: objects between processes, with arrays through shared memory."""
