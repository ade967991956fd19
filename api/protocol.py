"""Adds a limit on the size of headers to uvicorn's httptools parser, which has none."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGEST_HEADERS = 64 << 10


class BoundedProtocol(HttpToolsProtocol):
    """Headers are read before any key is checked, so anyone who can connect could fill the memory with them."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _LARGEST_HEADERS and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {_LARGEST_HEADERS >> 10} KB.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)
