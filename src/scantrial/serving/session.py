"""One MRD session, from its config to the server's close."""

import io
import socket

from scantrial.base.errors import InputError
from scantrial.data.formats import mrd
from scantrial.serving.assessment import Assessor, log_result
from scantrial.serving.channel import Channel
from scantrial.serving.intake import Arrival
from scantrial.serving.replies import Replies
from scantrial.serving.result import Result
from scantrial.serving.store import Store

IMAGES_ONLY = b"images"  # the one config that changes anything. A config never names code to run
_BUFFER_BYTES = 2**20


class Session:
    def __init__(self, connection: socket.socket, assessor: Assessor, store: Store) -> None:
        self._assessor, self._store = assessor, store
        self._channel = Channel(connection, assessor.limits)
        self._replies = Replies(self._channel.send)
        self._images_only = False
        self._begun: Result | None = None

    def run(self) -> None:
        heard_all = False
        try:
            heard_all = self._converse()
        finally:
            self._channel.send(mrd.CLOSING)
            self._channel.finish(heard_all)

    def _converse(self) -> bool:
        """Whether the client got as far as its close."""
        replies = self._replies
        intake = self._assessor.intake(replies.part)
        stream = io.BufferedReader(self._channel, _BUFFER_BYTES)
        try:
            for message in mrd.messages(stream, self._assessor.limits.scan_bytes):
                if isinstance(message, mrd.Text) and message.kind == mrd.CONFIG_NAME:
                    self._images_only = message.content == IMAGES_ONLY and not intake.has_header
                intake.add(message)
                if replies.head is None and intake.head is not None:
                    replies.head = intake.head
                    if not self._images_only:  # so that a crash leaves word of the scan
                        begun = self._assessor.begun(protocol=intake.facts.protocol)
                        self._begun = self._store.save(begun)
        except InputError as error:
            if intake.has_header or intake.head is not None:
                self._answer(Arrival(intake.facts, problem=str(error)))
            else:  # no scan, and so nothing to alarm the operator with
                replies.text("ERROR", f"The session was refused: {error}")
            return False
        if intake.head is None and (intake.noise or not intake.has_header):
            return True  # a check of the connection, or a scanner's adjustment
        arrival = intake.finish()
        if arrival.scan is not None and arrival.images is not None and not intake.parts:
            replies.whole(arrival.scan, arrival.images)
        self._answer(arrival)
        return True

    def _answer(self, arrival: Arrival) -> None:
        if self._images_only:
            if arrival.problem:
                self._replies.text("ERROR", f"The scan was refused: {arrival.problem}")
            return
        result, images = self._assessor.assess(self._begun or self._assessor.begun(), arrival)
        result = self._store.save(result)
        log_result(result)
        if images is not None and arrival.scan is not None:
            self._replies.findings(result, arrival.scan, images)
        self._replies.summary(result)
