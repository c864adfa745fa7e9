"""One MRD session, from the client's config message to the server's close message."""

import socket

from scantrial.base.errors import InputError
from scantrial.data.formats import mrd
from scantrial.serving.assessment import Assessor
from scantrial.serving.connection import ClientConnection
from scantrial.serving.replies import ReplyWriter
from scantrial.serving.result import log_result
from scantrial.serving.store import ResultStore
from scantrial.serving.thumbnail import draw_thumbnail

# This is the only config that changes anything. A config never names code to run.
_IMAGES_ONLY = mrd.Text(mrd.CONFIG_NAME, b"images")


def run_session(client: socket.socket, assessor: Assessor, store: ResultStore) -> None:
    """Receive one scan and answer it. Whatever the client does, the last reply is a close."""
    connection = ClientConnection(client, assessor.limits)
    has_client_closed = False
    try:
        has_client_closed = _answer_scan(connection, assessor, store)
    finally:
        connection.send(mrd.CLOSING)
        connection.finish(has_unread_input=not has_client_closed)


def _answer_scan(connection: ClientConnection, assessor: Assessor, store: ResultStore) -> bool:
    """Return whether the stream was read as far as the client's close message."""
    replies = ReplyWriter(connection.send)
    assembler = assessor.start_assembly(on_slice=replies.send_slices)
    pending = assessor.start_result("stream")
    stream_problem = None
    try:
        for message in mrd.read_messages(connection, assessor.limits.scan_bytes):
            assembler.add(message)
            if replies.client_head is not None:  # The rest concerns only the start of a scan.
                continue
            if isinstance(message, mrd.Text) and message == _IMAGES_ONLY:
                assembler.keeps_slices = False
            replies.client_head = assembler.first_head
            if assembler.first_head is not None and assembler.keeps_slices:
                # The scan is stored as it starts, so that a crash leaves a record of it.
                pending = store.save(assessor.start_result("stream").with_header(assembler.header))
    except InputError as error:
        stream_problem = str(error)

    if assembler.has_scan and assembler.keeps_slices:
        received = assembler.abandon(stream_problem) if stream_problem else assembler.finish()
        if received.pictures and not assembler.slice_images:
            replies.send_all_slices(received.pictures)
        result, model_images = assessor.assess(pending, received)
        result = store.save(result, draw_thumbnail(received))
        log_result(result)
        if model_images:
            replies.send_findings(result, model_images)
        replies.send_summary(result)
    elif problem := stream_problem or assembler.flush():
        # Such a session gets no result, so that it never raises a call to rescan.
        replies.send_text("ERROR", f"The session was refused: {problem}")
    return not stream_problem
