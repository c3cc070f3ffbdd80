// DOM helpers. They insert strings only as text nodes, never as markup.

export const $ = (selector) => document.querySelector(selector);

// createElement takes a tag name with optional classes, such as "p.hint.wide". It omits falsy children.
export function createElement(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat(2).filter(Boolean));
  return node;
}

// setAccessibleLabel marks node as an image, sets label as its tooltip and ARIA label, and returns node.
export function setAccessibleLabel(node, label) {
  return Object.assign(node, { role: "img", ariaLabel: label, title: label });
}

// setFlexGrow returns node.
export function setFlexGrow(node, flexGrow) {
  node.style.flexGrow = flexGrow;
  return node;
}

// setChildren replaces parent's children. It keeps unchanged nodes, which preserves text selections and tooltips.
export function setChildren(parent, children) {
  const oldChildren = [...parent.children];
  const newChildren = children.map((child) => {
    const i = oldChildren.findIndex((node) => node.isEqualNode(child));
    return i < 0 ? child : oldChildren.splice(i, 1)[0];
  });
  oldChildren.forEach((node) => node.remove());
  newChildren.forEach((node, i) => parent.children[i] === node || parent.insertBefore(node, parent.children[i] ?? null));
}

// setText writes text only if it differs, because an ARIA live region announces every write.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
