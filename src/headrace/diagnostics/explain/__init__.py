"""`headrace explain`: a command goes in, and a verdict on why it is slow comes out.

    while it runs   launch.py -> observer.py (/proc, and stacks from injected/) -> history.py
    afterwards      time_accounting.py -> interval.py -> rules/ -> diagnosis.py -> output.py

`activities.py` and `source_code.py` tell from a stack what a thread was doing. Start with `diagnosis.py`.
"""
