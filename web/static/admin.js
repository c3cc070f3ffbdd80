// Sends requests to the admin listener, with the admin key if the user has entered one.

const storageKey = "kvrelay-admin-key";

export const hasAdminKey = () => sessionStorage.getItem(storageKey) !== null;

export const setAdminKey = (key) => sessionStorage.setItem(storageKey, key);

export const clearAdminKey = () => sessionStorage.removeItem(storageKey);

// encodeHeaderValue maps a key's UTF-8 bytes to Latin-1 characters, because fetch accepts no others in a header.
export const encodeHeaderValue = (key) => String.fromCharCode(...new TextEncoder().encode(key.trim()));

// Without an admin key, fetchAdmin leaves Authorization to the browser, because a reverse proxy may require it.
export function fetchAdmin(path, options) {
  const authHeaders = hasAdminKey() && { Authorization: `Bearer ${encodeHeaderValue(sessionStorage.getItem(storageKey))}` };
  return fetch(path, { ...options, headers: { ...options.headers, ...authHeaders } });
}
