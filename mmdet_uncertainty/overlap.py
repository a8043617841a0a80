"""A ``map`` whose calls overlap, and whose memory does not grow with its input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar('Item')
Result = TypeVar('Result')


def overlapped(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    prepare_thread: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """In order, and at most ``workers`` items ahead. An error comes after all earlier results.

    The first item is done alone, so that whatever is set up on first use is set up once.

    >>> list(overlapped(abs, range(-3, 2), workers=2))
    [3, 2, 1, 0, 1]
    """
    waiting, pending = iter(items), deque[Future[Result]]()
    for item in waiting:
        yield function(item)
        break
    pool, failure = ThreadPoolExecutor(workers, initializer=prepare_thread), None
    try:
        while True:
            try:
                pending.append(pool.submit(function, next(waiting)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            while pending and (len(pending) > workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if failure:
        raise failure
