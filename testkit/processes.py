"""For processes that a test signals itself, and so starts with `Popen`."""

import signal
import threading

from inflight_common.runtime.reaper import signal_on_parents_death


def ending_with_us():
    """A `preexec_fn`, so that a killed test leaves nothing running. Another thread's end would set it off too."""
    if threading.current_thread() is threading.main_thread():
        return lambda: signal_on_parents_death(signal.SIGKILL)
    return None
