// Requests to the dashboard's server. The key comes in the link's fragment, which the browser sends to no one.

// Moves the key from the address bar, where others could see it, to this origin's storage.
export function takeKeyFromLink() {
  const key = /^#key=([\w-]+)$/.exec(location.hash)?.[1];
  if (key) {
    localStorage.setItem("key", key);
    history.replaceState(null, "", "/");
  }
}

export class Locked extends Error {}

export async function ask(path, method = "GET") {
  const headers = { "X-Kvseq-Key": localStorage.getItem("key") ?? "none" };
  const response = await fetch(`/api/${path}`, { method, headers }).catch(() => {
    throw new Error("kvseq dashboard does not answer. The page goes on when it is started again.");
  });
  if (!response.ok) {
    const message = await response.text();
    throw response.status === 401 ? new Locked(message) : new Error(message);
  }
  return response.json();
}
