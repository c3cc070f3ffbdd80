import select
import socket
import ssl
import subprocess

import pytest
from servers import create_certificate, find_free_port, start_masters, wait_until
from test_store import can_round_trip

from kvrelay_vllm.credentials import TlsFiles
from kvrelay_vllm.errors import SetupError


def format_tls_config(port, certificate, key):
    """The self-signed certificate is the CA, the server's and the client's."""
    files = f'tls-cert-file "{certificate}"', f'tls-ca-cert-file "{certificate}"', f'tls-key-file "{key}"'
    return f"tls-port {port}", "tls-auth-clients yes", *files


@pytest.mark.parametrize("mode", ["standalone", "cluster", "sentinel"])
def test_rotated_password_file_is_read_for_new_connections(start_redis, open_store, tmp_path, caplog, mode):
    (server,) = start_masters(start_redis, 1) if mode == "cluster" else [start_redis()]
    url = f"redis://kvrelay@{server.address}"
    if mode == "sentinel":
        sentinel = start_redis(f"sentinel monitor main 127.0.0.1 {server.port} 1", sentinel=True)
        url = f"redis+sentinel://kvrelay@{sentinel.address}/main"

    def set_password(password):
        server.execute_command("ACL", "SETUSER", "kvrelay", "on", "resetpass", f">{password}", "~*", "+@all")

    password_file = tmp_path / "password"
    password_file.write_text("s3cret-1\n")
    set_password("s3cret-1")
    store = open_store(url, store_password_file=password_file)

    # The session stays up, and its first pipeline needs a new connection.
    password_file.write_text("s3cret-2\n")
    set_password("s3cret-2")
    assert can_round_trip(store)

    set_password("s3cret-3")
    server.execute_command("CLIENT", "KILL", "USER", "kvrelay")
    assert not can_round_trip(store)
    wait_until(lambda: "authentication failed" in caplog.text)
    password_file.write_text("")
    wait_until(lambda: "is empty" in caplog.text)
    password_file.write_text("s3cret-3")
    wait_until(lambda: can_round_trip(store))
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_client_certificate_errors_name_the_cause(start_redis, open_store, tmp_path, protocol):
    (certificate, key), port = create_certificate(tmp_path, "trusted"), find_free_port()
    other_certificate, other_key = create_certificate(tmp_path, "other")
    start_redis(*format_tls_config(port, certificate, key), f"tls-protocols {protocol}")
    encrypted_key, combined_file = tmp_path / "encrypted.key", tmp_path / "combined.pem"
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes256", "-passout", "pass:s3cret", "-out", encrypted_key],
        check=True,
    )
    combined_file.write_text(certificate.read_text() + key.read_text(), "utf-8-sig", newline="\r\n")

    def open_with(cert_file, key_file):
        return open_store(
            f"rediss://localhost:{port}", store_ca=certificate, store_cert=cert_file, store_key=key_file
        )

    assert can_round_trip(open_with(combined_file, combined_file))
    for cert_file, key_file, expected_message in 10 * [  # The alert races with the first send.
        ("", "", "requires a client certificate"),
        (other_certificate, other_key, "rejected the client certificate"),
        (certificate, other_key, "certificate and its key"),
        (certificate, encrypted_key, "is encrypted"),
    ]:
        with pytest.raises(SetupError, match=expected_message):
            open_with(cert_file, key_file)


@pytest.mark.parametrize("mode", ["standalone", "cluster"])
def test_rotated_certificates_are_read_for_new_connections(start_redis, open_store, tmp_path, mode):
    (certificate, key), port = create_certificate(tmp_path, "old"), find_free_port()
    config = format_tls_config(port, certificate, key)
    if mode == "cluster":
        config += "tls-cluster yes", "cluster-announce-ip 127.0.0.1"
        (server,) = start_masters(lambda *cluster_config: start_redis(*config, *cluster_config), 1)
    else:
        server = start_redis(*config)
    store = open_store(
        f"rediss://localhost:{port}", store_ca=certificate, store_cert=certificate, store_key=key
    )
    assert can_round_trip(store)

    new_certificate, new_key = create_certificate(tmp_path, "new")
    new_files = "tls-cert-file", new_certificate, "tls-ca-cert-file", new_certificate, "tls-key-file", new_key
    server.execute_command("CONFIG", "SET", *map(str, new_files))
    server.execute_command("CLIENT", "KILL", "TYPE", "normal")
    assert not can_round_trip(store)
    new_certificate.replace(certificate)
    new_key.replace(key)
    wait_until(lambda: can_round_trip(store))


def test_alert_is_reported_if_the_reset_precedes_the_first_send(start_redis, tmp_path):
    (certificate, key), port = create_certificate(tmp_path, "trusted"), find_free_port()
    other_certificate, other_key = create_certificate(tmp_path, "other")
    start_redis(*format_tls_config(port, certificate, key))
    context = TlsFiles(*map(str, (certificate, other_certificate, other_key))).load_context()
    with context.wrap_socket(
        socket.create_connection(("127.0.0.1", port), 30), server_hostname="localhost"
    ) as tls_socket:
        poller = select.poll()
        poller.register(tls_socket, select.POLLHUP)
        assert poller.poll(30_000)
        with pytest.raises(ssl.SSLError, match="alert unknown ca"):
            tls_socket.sendall(b"PING\r\n")
