"""One MRD session, from its config to the server's close."""

import socket

from scantrial.base.errors import InputError
from scantrial.data.formats import mrd
from scantrial.serving.assessment import Assessor
from scantrial.serving.channel import Channel
from scantrial.serving.intake import Arrival
from scantrial.serving.logs import log_result
from scantrial.serving.replies import Replies
from scantrial.serving.store import Store

IMAGES_ONLY = b"images"  # the one config that changes anything. A config never names code to run


def converse(connection: socket.socket, assessor: Assessor, store: Store) -> None:
    """Whatever the client does, the session ends with the server's close."""
    channel, heard_all = Channel(connection, assessor.limits), False
    try:
        heard_all = _answer(channel, assessor, store)
    finally:
        channel.send(mrd.CLOSING)
        channel.finish(heard_all)


def _answer(channel: Channel, assessor: Assessor, store: Store) -> bool:
    """Whether the client got as far as its close."""
    replies, begun, broken = Replies(channel.send), assessor.begun(), None
    intake = assessor.intake(replies.images)
    try:
        for message in mrd.messages(channel, assessor.limits.scan_bytes):
            intake.add(message)
            if replies.head is not None:
                continue
            if isinstance(message, mrd.Text) and message == (mrd.CONFIG_NAME, IMAGES_ONLY):
                intake.keeps = False
            replies.head = intake.head
            if intake.head is not None and intake.keeps:  # so that a crash leaves word of the scan
                begun = store.save(assessor.begun(protocol=intake.facts.protocol))
    except InputError as error:
        broken = str(error)
    # A check of the connection or a scanner's adjustment is no scan, and must raise no alarm.
    is_scan = intake.head is not None or (intake.has_header and not intake.noise)
    if not (is_scan and intake.keeps):
        if problem := broken or intake.flush():
            replies.text("ERROR", f"The session was refused: {problem}")
        return not broken
    arrival = Arrival(intake.facts, problem=broken) if broken else intake.finish()
    if arrival.pictures and not intake.finished:
        replies.whole(arrival.pictures)
    result, read = assessor.assess(begun, arrival)
    log_result(result := store.save(result))
    if read:
        replies.findings(result, read)
    replies.summary(result)
    return not broken
