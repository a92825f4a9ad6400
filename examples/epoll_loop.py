"""A `Wheel` in a custom epoll loop. A client sends three messages and then none, so its idle timeout expires."""

import select
import socket

import tickwheel

IDLE_TIMEOUT = "300ms"


def main():
    server_socket, client_socket = socket.socketpair()
    with server_socket, client_socket, tickwheel.Wheel() as wheel, select.epoll() as epoll:
        epoll.register(wheel.fileno(), select.EPOLLIN)  # readable when the wheel has work to do
        epoll.register(server_socket, select.EPOLLIN)

        for message_id in range(1, 4):
            wheel.call_later(message_id * 0.01, client_socket.send, b"message %d\n" % message_id)

        idle_timer = wheel.call_later(IDLE_TIMEOUT, print, "idle for 300 ms")
        while idle_timer.active:
            for descriptor, _ in epoll.poll():
                if descriptor == wheel.fileno():
                    wheel.run_due()  # callbacks run here, on this thread
                else:
                    print(server_socket.recv(100).decode(), end="")
                    idle_timer.reset(IDLE_TIMEOUT)


if __name__ == "__main__":
    main()
