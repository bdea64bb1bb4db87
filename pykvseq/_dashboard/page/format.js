// Numbers and text, as the page writes them.

export const count = (number) => number.toLocaleString();

export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

const threeDigits = (number) => number.toLocaleString(undefined, { maximumSignificantDigits: 3 });

// It rounds down, so that 100% means all.
export const percent = (share) => `${count(Math.floor(1000 * share) / 10)}%`;

export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = units.findLastIndex((_, index) => index === 0 || bytes >= 1000 ** index);
  return `${threeDigits(bytes / 1000 ** power)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds >= 3600) {
    return `${threeDigits(seconds / 3600)} h`;
  }
  return seconds >= 120 ? `${threeDigits(seconds / 60)} min` : `${count(Math.round(10 * seconds) / 10)} s`;
}

// The time of day, or for an earlier day the date.
export function when(secondsSinceEpoch) {
  const time = new Date(1000 * secondsSinceEpoch);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday
    ? time.toLocaleTimeString(undefined, { hourCycle: "h23" })
    : time.toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

const SYMBOLS = { "\n": "↵", "\r": "␍", "\t": "⇥", " ": " " };

// Spells out the characters that cannot be seen, or that would reorder the text around them.
export const oneLine = (text) =>
  text.replace(/[\p{Cc}\p{Cf}\p{Z}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    return SYMBOLS[character] ?? `‹U+${code}›`;
  });

// The same, but lines still end.
export const visible = (text) => text.split("\n").map(oneLine).join("↵\n");
