"""Visits a server's pages in a real Chromium."""

from contextlib import contextmanager
from urllib.parse import urlsplit


@contextmanager
def visiting(browser, server, prepare=lambda page: None, **options):
    """On leaving, it checks that the page broke no rule and asked no one else for anything.

    `prepare` is given the page before it goes there.
    """
    faults, hosts = [], set()
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda x: "Security Policy" in x.text and faults.append(x.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        prepare(page)
        page.goto(server.url)
        yield page
    assert not faults
    assert hosts == {urlsplit(server.url).netloc}
