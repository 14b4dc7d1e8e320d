"""Back-pressure on a client's socket, in both directions."""

import asyncio
import select


class Flow:
    """Reading stops while the connection or its request has too much input waiting."""

    __slots__ = ("_held", "_transport", "_unwanted", "read_paused", "writable")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held = self._unwanted = False  # by the connection, and by its request
        self.read_paused = False
        self.writable: asyncio.Event | None = None  # there is one only while writers must wait

    def hold_input(self, held: bool) -> None:
        self._held = held
        self._follow()

    def pause_reading(self) -> None:
        self._unwanted = True
        self._follow()

    def resume_reading(self) -> None:
        if self._unwanted:
            self._unwanted = False
            self._follow()

    def _follow(self) -> None:
        paused = self._held or self._unwanted
        if paused != self.read_paused:
            self.read_paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def pause_writing(self) -> None:
        self.writable = self.writable or asyncio.Event()

    def resume_writing(self) -> None:
        if self.writable is not None:
            self.writable.set()
            self.writable = None

    def has_hung_up_unseen(self) -> bool:
        """The event loop notices that a client has left only while it reads."""
        socket = self._transport.get_extra_info("socket") if self.read_paused else None
        if socket is None or socket.fileno() < 0:
            return False
        poll = select.poll()
        poll.register(socket.fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))
