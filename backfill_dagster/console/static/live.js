// Patches the page in place, so that focus, typing, selections and an open dialog survive each update.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.tagName || old.tagName !== fresh.tagName || old.id !== fresh.id) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const olds = [...old.childNodes], freshes = [...fresh.childNodes];
  freshes.forEach((node, index) => (olds[index] ? patch(olds[index], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

while (document.querySelector("main[data-live]")) {
  await new Promise((resolve) => setTimeout(resolve, 1500));
  if (document.hidden) continue;
  const page = await fetch(location.href, { signal: AbortSignal.timeout(30_000) })
    .then((response) => (response.ok && !response.redirected ? response.text() : ""))
    .catch(() => "");
  const fresh = new DOMParser().parseFromString(page, "text/html").getElementById("main");
  const focused = document.activeElement;
  document.getElementById("offline").hidden = Boolean(fresh);
  if (fresh) patch(document.getElementById("main"), fresh);
  if (!focused.isConnected) document.getElementById(focused.id)?.focus({ preventScroll: true }); // its row moved
}
