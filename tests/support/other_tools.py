"""Looks into a test bucket, and copies to and from it, as an ordinary tool would. GCS's XML API takes AWS's client."""

import azurite
import s3


def _split(url):
    return url.partition("://")[2].split("/", 1)


def keys_under(port, url):
    bucket, prefix = _split(url)
    if url.startswith("az:"):
        keys = azurite.keys(port, bucket, f"{prefix}/")
    else:
        found = s3.outside_client(port).list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")
        keys = [each["Key"] for each in found.get("Contents", [])]
    return [key.removeprefix(f"{prefix}/") for key in keys]


def upload(port, folder, url):
    (bucket, prefix), client = _split(url), s3.outside_client(port)
    for file in [each for each in folder.rglob("*") if each.is_file()]:
        key = f"{prefix}/{file.relative_to(folder)}"
        if url.startswith("az:"):
            azurite.request(port, "PUT", f"{bucket}/{key}", file.read_bytes())
        else:
            client.put_object(Bucket=bucket, Key=key, Body=file.read_bytes())


def download(port, url, folder):
    (bucket, prefix), client = _split(url), s3.outside_client(port)
    for name in keys_under(port, url):
        if url.startswith("az:"):
            data = azurite.request(port, "GET", f"{bucket}/{prefix}/{name}")
        else:
            data = client.get_object(Bucket=bucket, Key=f"{prefix}/{name}")["Body"].read()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
