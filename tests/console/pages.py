"""A real server on loopback, and a client that reads its pages and sends their forms as a browser would."""

import socket
import threading
from contextlib import contextmanager
from html.parser import HTMLParser

import httpx
import uvicorn

from tests.support.processes import HOST


@contextmanager
def serving(app):
    with socket.create_server((HOST, 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Page(HTMLParser):
    def __init__(self, client, response):
        super().__init__()
        self.client, self.response, self.status = client, response, response.status_code
        self.elements = []  # each a dict of its attributes, with "tag", "text" and "form"
        self._words, self._form, self._open = [], None, None
        self.feed(response.text)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        element = {**dict(attributes), "tag": tag, "text": "", "form": self._form}
        self.elements.append(element)
        if tag == "form":
            self._form = element
        elif tag in {"a", "button", "textarea", "select"}:
            self._open = element
        elif tag == "option" and ("selected" in element or "value" not in self._open):
            self._open["value"] = element["value"]

    def handle_endtag(self, tag):
        if tag == "form":
            self._form = None
        if tag == "textarea":
            self._open["value"] = self._open["text"].removeprefix("\n")
        if self._open and tag == self._open["tag"]:
            self._open = None

    def handle_data(self, data):
        self._words.append(data)
        if self._open:
            self._open["text"] += data

    def all(self, tag):
        return [element for element in self.elements if element["tag"] == tag]

    @property
    def buttons(self):
        return [button["text"] for button in self.all("button")]

    @property
    def boxes(self):
        return {
            e["name"]: e.get("value") for e in self.elements if e["tag"] in {"input", "select", "textarea"}
        }

    def follow(self, label):
        return self.client.open(next(link["href"] for link in self.all("a") if label in link["text"]))

    def press(self, label, fields=(), files=()):
        [button] = [button for button in self.all("button") if button["text"] == label]
        sent = {
            element["name"]: element.get("value", "")
            for element in self.elements
            if element["form"] is button["form"]
            and element.get("name")
            and element.get("type") not in {"file", "checkbox"}
            and (element["tag"] != "button" or element is button)
        }
        action = button.get("formaction") or button["form"].get("action") or self.response.url
        return self.client.send_form(action, sent | dict(fields), files=dict(files) or None)


class Client(httpx.Client):
    def __init__(self, address, **options):
        super().__init__(
            base_url=address, follow_redirects=True, trust_env=False, verify=False, timeout=60, **options
        )
        self.origin = address

    def open(self, path, **query):
        return Page(self, self.get(path, params=query or None))

    def send_form(self, path, fields=None, **options):
        return Page(self, self.post(path, data=fields, **{"headers": {"Origin": self.origin}} | options))
