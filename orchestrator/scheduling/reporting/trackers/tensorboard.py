"""TensorBoard: one event file a lineage, which a resume goes on with."""

import struct
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

from contracts.config import Config
from contracts.store.folder import RunFolder
from orchestrator.scheduling.reporting.trackers.tracker import Point, last_final_evaluation

_HEAD = struct.Struct("<QI")  # a record's length, and the checksum of that
_FOOT_BYTES = 4
_LARGEST_FLOAT32 = 3.4e38


class Client:
    def __init__(self, config: Config, folder: RunFolder, home: Path) -> None:
        self.last_step, self.last_evaluation = 0, -1
        path = home / folder.lineage / "events.out.tfevents.0.inflight"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self._writer = RecordWriter(self._file)
        self._file.truncate(whole := self._read_back())
        if not whole:
            self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def send(self, points: list[Point]) -> None:
        for point in points:
            values = [
                Summary.Value(tag=name, simple_value=max(-_LARGEST_FLOAT32, min(value, _LARGEST_FLOAT32)))
                for name, value in point.values.items()
            ]
            event = Event(wall_time=point.time or time.time(), step=point.step, summary=Summary(value=values))
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _read_back(self) -> int:
        """Notes what the file holds, and returns where its whole records end. Only the last one can be torn."""
        whole = self._file.seek(0)
        while len(head := self._file.read(_HEAD.size)) == _HEAD.size:
            length, checksum = _HEAD.unpack(head)
            if checksum != masked_crc32c(head[:8]):
                break
            if len(body := self._file.read(length + _FOOT_BYTES)) < length + _FOOT_BYTES:
                break
            event, whole = Event.FromString(body[:length]), self._file.tell()
            values = {value.tag: value.simple_value for value in event.summary.value}
            if "eval_s" in values:
                self.last_evaluation = last_final_evaluation(event.step, values)
            elif event.HasField("summary"):
                self.last_step = event.step
        return whole
