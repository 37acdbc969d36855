-- Runs a batch of calls on token buckets, atomically, and returns each bucket as it was before.
-- Go works out every caller's result from that, with the same arithmetic (internal/bucket).
--
-- KEYS      the buckets
-- ARGV[1]   the plan, which internal/remote/wire.go packs:
--
--   HEADER  now       the caller's estimate of Redis's time
--           runs      how many runs follow
--   runs    plain takes, on keys that nothing else in the batch uses. Each run is one ASK, for
--           every key after the previous run's up to its own.
--   steps   everything else, in order. Each starts with its kind and a count. A take goes on with
--           that many ASKs, and any other step with a TARGET and that many numbers.
--
--   TARGET  key       a place in KEYS
--           field     the caller's limit, as the name of a hash field...
--           cap, capPart, gain, unit    ...and as numbers
--           now       the time on the caller's own timeline, or -1 for the shared one
--   ASK     a TARGET, and then
--           cost      of one call
--           times     how many calls, one after another
--           maxWait   the longest wait that the caller accepts
--           ahead     further tokens to take, for waiters who proceed before this one
--           strict    1 to refuse a call that is earlier than the bucket's stamp
--           keepLimit 1 to leave an existing bucket under the limit that it has
--
-- The reply is Redis's time, and then for each key one of
--
--   its value         if that is SHORT, and the field is the one in the key's first TARGET
--   OTHER, two lengths, its field and its value    The value is empty if it cannot be read,
--                                                  and the field too if the key is missing.
--
-- A bucket is a hash of one field; docs/redis.md describes it. Times are microseconds. An amount is
-- whole + part/unit tokens, and a bucket earns gain parts a microsecond. Every number is an integer
-- below 2^53.

local HEADER, TARGET, ASK = '<i7i2', '<i2Bc0i6i7i7i7i7', '<i2Bc0i6i7i7i7i7i6i6i7i6BB'
local SHORT = '<i6i7i7i5' -- whole, part, stamp, expiry
local OTHER = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' -- as long as SHORT, and never a valid one
local MISSING = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local TOLERANCE = 1000 -- how far a time may stray from Redis's clock
local KEYS, plan, call, try, pack, read = KEYS, ARGV[1], redis.call, redis.pcall, struct.pack, struct.unpack

-- The caller's time stands unless Redis's clock contradicts it.
local clock = call('TIME')
local seconds = clock[1] + 0
local time = seconds * 1000000 + clock[2]
local sharedNow, runs, at = read(HEADER, plan, 1)
if sharedNow > time or sharedNow < time - TOLERANCE then sharedNow = time end

-- Writes a bucket that is needed for so many microseconds. The key lives for a margin beyond
-- that, so most writes can leave its expiry alone. Real time says nothing about a caller's own
-- timeline, so there the margin is a day.
local lastTTL, lastTTLText
local function write(key, field, needed, own, format, whole, part, stamp, expiry, due, pause, setAside)
  local ttl
  if own or seconds + needed / 1e6 + 1.1 > expiry then
    ttl = needed < 5e15 and needed * 1.25 / 1e6 + (own and 86402 or 3) or 6.25e9
    ttl = ttl - ttl % 1
    expiry = seconds + ttl
    if ttl ~= lastTTL then lastTTL, lastTTLText = ttl, string.format('%d', ttl) end
  end
  call('HSET', key, field, pack(format, whole, part, stamp, expiry, due, pause, setAside))
  if ttl then call('EXPIRE', key, lastTTLText) end
end

----------------------------------------------------------------------------------------------------
-- Plain takes, which are nearly all calls. Whatever is unusual about a key leaves it for take(), below.

local reply = { pack('<i7', time) }
local unusual -- for each such key, where its ASK is in the plan
local missing -- whether the last key was, in which case the next is likely to be
local first = 1
for _ = 1, runs do
  local last, field, cap, capPart, gain, unit, now, cost, times, maxWait, _, _, _, following = read(ASK, plan, at)
  local own, latest = now >= 0, now
  if not own then now, latest = sharedNow, time + TOLERANCE end

  for k = first, last do
    local key, value, whole, part, stamp, expiry = KEYS[k], nil, nil, nil, nil, nil
    if missing then missing = call('EXISTS', key) == 0 end
    if not missing then
      value = try('HGET', key, field)
      missing = not value and call('EXISTS', key) == 0
    end
    if missing then
      value, whole, part, stamp, expiry = MISSING, cap, capPart, now, 0
    elseif value and #value == 25 then
      whole, part, stamp, expiry = read(SHORT, value, 1)
      local parts = now > stamp and part + (now - stamp) * gain or part
      if expiry > 0 and whole <= cap and part >= 0 and part < unit and stamp >= 0 and stamp <= latest and parts < 2 ^ 52 then
        part = parts % unit
        whole = whole + (parts - part) / unit
        if whole > cap or whole == cap and part > capPart then whole, part = cap, capPart end
        if now > stamp then stamp = now end
      else
        whole = nil
      end
    end

    reply[k + 1] = value
    if whole and whole >= cost then
      whole = whole >= cost * times and whole - cost * times or whole % cost
      write(key, field, ((cap - whole) * unit + capPart - part) / gain, own, SHORT, whole, part, stamp, expiry)
    elseif not whole or own or maxWait > 0 then -- any other denial changes nothing
      unusual = unusual or {}
      unusual[k] = at
    end
  end
  first, at = last + 1, following
end

if not unusual and at > #plan then return table.concat(reply) end

----------------------------------------------------------------------------------------------------
-- Arithmetic, as in internal/bucket/amount.go

local MAX_DEBT = 1e14
local min, max = math.min, math.max

-- Returns (a*b + c) / d and the remainder. A quotient past 2^53 is only close, which is enough.
local function mulDiv(a, b, c, d)
  local x = a * b + c
  if x < 2 ^ 52 then
    local r = x % d
    return (x - r) / d, r
  end
  local br, r = math.fmod(b, d), math.fmod(c, d)
  local bq, q = (b - br) / d, (c - r) / d
  while a > 0 do
    if a % 2 == 1 then
      a, q, r = a - 1, q + bq, r + br
      if r >= d then q, r = q + 1, r - d end
    end
    a, bq, br = a / 2, bq * 2, br * 2
    if br >= d then bq, br = bq + 1, br - d end
  end
  return q, r
end

local function sub(rule, whole, part, lessWhole, lessPart)
  if part >= lessPart then return whole - lessWhole, part - lessPart end
  return whole - lessWhole - 1, part - lessPart + rule.unit
end

local function lesser(whole, part, otherWhole, otherPart)
  if whole < otherWhole or whole == otherWhole and part < otherPart then return whole, part end
  return otherWhole, otherPart
end

-- Returns an amount under another rule in this rule's parts, rounded up.
local function convert(rule, from, whole, part)
  local parts = mulDiv(part, rule.unit, from.unit - 1, from.unit)
  if parts == rule.unit then return whole + 1, 0 end
  return whole, parts
end

----------------------------------------------------------------------------------------------------
-- One bucket, as in internal/bucket/state.go, take.go and amend.go. A bucket is a table of rule,
-- whole, part, stamp, due, pause and setAside. A missing key has no rule.

local function setBalance(b, whole, part)
  local rule = b.rule
  if whole > rule.cap or whole == rule.cap and part >= rule.capPart then
    b.whole, b.part, b.setAside = rule.cap, rule.capPart, 0
  else
    b.whole, b.part = whole, part
  end
end

-- Creates a missing bucket, and refills any other.
local function open(b, rule, now)
  if not b.rule then
    b.rule, b.whole, b.part, b.stamp, b.due, b.pause, b.setAside = rule, rule.cap, rule.capPart, now, 0, 0, 0
  elseif now > b.stamp then
    local earned, part = mulDiv(now - b.stamp, b.rule.gain, b.part, b.rule.unit)
    if b.pause > 0 then b.pause = max(b.pause - (now - b.stamp), 0) end
    b.stamp = now
    setBalance(b, b.whole + earned, part)
  end
end

-- Returns the balance under another limit, with as much in use as before, and what is set aside.
local function under(b, rule)
  local old = b.rule
  local whole, part = sub(rule, rule.cap, rule.capPart, convert(rule, old, sub(old, old.cap, old.capPart, b.whole, b.part)))
  local lowest = -max(rule.cap, 1)
  if rule.cap >= old.cap then lowest = min(lowest, whole) end
  whole = whole - b.setAside
  return max(whole, lowest), part, min(max(lowest - whole, 0), MAX_DEBT)
end

-- Returns the balance, less what would overflow before a pause ends.
local function usable(b)
  if b.pause == 0 then return b.whole, b.part end
  local rule = b.rule
  local whole, part = sub(rule, rule.cap, rule.capPart, mulDiv(b.pause, rule.gain, 0, rule.unit))
  if whole < -MAX_DEBT then whole, part = -MAX_DEBT, 0 end
  return lesser(b.whole, b.part, whole, part)
end

-- Brings the bucket up to date, and returns how long the ask has to wait, or nil if it is denied.
local function quote(b, ask)
  open(b, ask.rule, ask.now)
  if b.rule ~= ask.rule and not ask.keepLimit then
    local whole, part, setAside = under(b, ask.rule)
    if ask.cost > 0 or setAside <= b.setAside then
      b.rule, b.whole, b.part, b.setAside = ask.rule, whole, part, setAside
    end
  end
  if ask.cost == 0 then return 0 end
  local rule, wait, whole, part = b.rule, b.pause, usable(b)
  local short = ask.ahead + ask.cost - whole
  if short > 0 then
    wait = max(wait, (mulDiv(short - 1, rule.unit, rule.unit - part + rule.gain - 1, rule.gain)))
  end
  if wait <= ask.maxWait and ask.cost <= rule.cap and b.whole > -MAX_DEBT then return wait end
end

-- Charges for as many of the ask's calls as there are tokens for, and at least for the one quoted.
local function grant(b, ask, wait)
  local whole, part = usable(b)
  local calls = ask.times > 1 and min(ask.times, math.floor(whole / ask.cost)) or 1
  b.whole, b.part, b.due = whole - ask.ahead - ask.cost * calls, part, b.stamp + wait
  if wait == 0 then b.setAside = 0 end
end

-- Takes an amount, but does not push the balance below floor. A negative amount is a refund.
local function charge(b, takenUnder, whole, part, floor)
  if whole < 0 and b.rule ~= takenUnder then
    local repaid = min(b.setAside, (sub(b.rule, 0, 0, whole, part)))
    b.setAside, whole = b.setAside - repaid, whole + repaid
  end
  local newWhole, newPart = sub(b.rule, b.whole, b.part, whole, part)
  if newWhole >= floor or whole < 0 then
    setBalance(b, newWhole, newPart)
  elseif b.whole >= floor then
    setBalance(b, floor, 0)
  end
end

local function cancel(b, takenUnder, tokens, due, prevDue, lessEarned)
  local whole, part = -tokens, 0
  if b.due == due then -- no call proceeds after it
    b.due = prevDue
  elseif max(b.due, due) > b.stamp then -- others were told their turns on the strength of it
    return
  elseif lessEarned == 1 then
    local earned, earnedPart = mulDiv(b.stamp - due, b.rule.gain, 0, b.rule.unit)
    whole, part = lesser(earned - min(tokens, b.rule.cap), earnedPart, 0, 0)
  end
  charge(b, takenUnder, whole, part, -MAX_DEBT)
end

local function bill(b, takenUnder, ceiling, ceilingPart, owed, owedPart, floor, pause)
  if b.rule == takenUnder then b.whole, b.part = lesser(b.whole, b.part, ceiling, ceilingPart) end
  local whole, part = convert(b.rule, takenUnder, owed, owedPart)
  charge(b, takenUnder, whole, part, floor)
  b.pause = max(b.pause, pause)
end

----------------------------------------------------------------------------------------------------
-- Storage. Version 1 has SHORT values, and LONG ones where due is not the stamp. Version 2 is
-- written only while a bucket has a pause or something set aside.

local LONG, VERSION_2 = SHORT .. 'i7', SHORT .. 'i7i7i6' -- and due; and due, pause and setAside
local rules = {} -- by their fields in version 1
local buckets, storedField, changed = {}, {}, {} -- by the place of the key; a damaged bucket is false

local function newRule(field, cap, capPart, gain, unit)
  rules[field] = { field = field, own = field:byte(2) == 99, cap = cap, capPart = capPart, gain = gain, unit = unit }
  return rules[field]
end

-- Returns the rule that a field of version 1 stands for, if any.
local function parseRule(field)
  if #field > 34 or not field:find('^\1[sc]') then return end
  local numbers, v, weight = {}, 0, 1
  for _, byte in ipairs({ field:byte(3, -1) }) do
    v, weight = v + byte % 128 * weight, weight * 128
    if byte < 128 then
      numbers[#numbers + 1] = v
      v, weight = 0, 1
    end
  end
  local cap, capPart, gain, unit = unpack(numbers)
  if #numbers == 4 and weight == 1 and cap <= 1e12 and capPart < unit and gain > 0 and max(gain, unit) <= 2 ^ 52 then
    return newRule(field, cap, capPart, gain, unit)
  end
end

-- Returns the bucket in a field and its value, or false if they hold none.
local function decode(field, value)
  local size, whole, part, stamp, expiry, due, pause, setAside = #value, nil, nil, nil, nil, nil, 0, 0
  if size == 25 then
    whole, part, stamp, expiry = read(SHORT, value, 1)
    due = stamp
  elseif size == 32 then
    whole, part, stamp, expiry, due = read(LONG, value, 1)
  elseif size == 45 and field:byte() == 2 then
    whole, part, stamp, expiry, due, pause, setAside = read(VERSION_2, value, 1)
    field = '\1' .. field:sub(2)
  end
  local rule = whole and (rules[field] or parseRule(field))
  if not rule or expiry <= 0 or whole > rule.cap or part < 0 or part >= rule.unit or stamp < 0 or pause < 0 or setAside < 0 then
    return false
  end
  return { rule = rule, whole = whole, part = part, stamp = stamp, due = due, pause = pause, setAside = setAside, expiry = expiry }
end

-- Reads a key, which is likely to have the given field, and puts it in the reply.
local function load(k, likelyField)
  local key, field = KEYS[k], likelyField
  local value = not missing and try('HGET', key, field)
  if not value or #value == 0 then
    local hash = try('HGETALL', key)
    if hash.err and not hash.err:find('WRONGTYPE') then call('HGETALL', key) end -- not the key's fault, so raise it
    missing = not hash.err and #hash == 0
    if missing then
      reply[k + 1], buckets[k] = MISSING, {}
      return
    end
    field, value = hash[1] or '', #hash == 2 and hash[2] or ''
  end

  local b = decode(field, value)
  buckets[k], storedField[k] = b, field
  if not b then
    reply[k + 1] = OTHER .. '\1\0' .. (field .. '?'):sub(1, 1)
    return
  end
  reply[k + 1] = field == likelyField and #value == 25 and value or OTHER .. string.char(#field, #value) .. field .. value
  if b.stamp > time + TOLERANCE and not b.rule.own then -- Redis's clock has stepped back
    b.due = max(b.due - (b.stamp - time), 0)
    b.stamp, changed[k] = time, true
  end
end

local function store(k, b)
  local key, rule, field = KEYS[k], b.rule, nil
  if rule then
    local format = b.due == b.stamp and SHORT or LONG
    local needed = ((rule.cap - b.whole) * rule.unit + rule.capPart - b.part) / rule.gain
    field = rule.field
    if b.pause > 0 or b.setAside > 0 then field, format, needed = '\2' .. field:sub(2), VERSION_2, max(needed, b.pause) end
    write(key, field, needed, rule.own, format, b.whole, b.part, b.stamp, b.expiry or 0, b.due, b.pause, b.setAside)
  end
  if storedField[k] and storedField[k] ~= field then call('HDEL', key, storedField[k]) end
end

----------------------------------------------------------------------------------------------------
-- The steps

local TAKE, PEEK, RESET, CHARGE, PAUSE, CANCEL, BILL = 1, 2, 3, 4, 5, 6, 7
local CHANGES = { [CHARGE] = '<i7', [PAUSE] = '<i7', [CANCEL] = '<i7i7i7i7', [BILL] = '<i7i7i7i7i7i7' }

-- Returns the bucket, the rule and the time of a TARGET. The bucket is false if the call may not use it.
local function target(k, field, cap, capPart, gain, unit, now)
  local rule = rules[field] or unit > 0 and newRule(field, cap, capPart, gain, unit) -- Inspect and Reset have none
  if buckets[k] == nil then load(k, field) end
  local b = buckets[k]
  if b and b.rule and rule and b.rule.own ~= rule.own then b = false end
  return b, rule, now >= 0 and now or sharedNow
end

-- Runs count ASKs, and charges all or none. Returns where they end. A run's ASK needs its key given.
local function take(at, count, givenKey)
  local asks, valid, granted = {}, true, true
  for i = 1, count do
    local k, field, cap, capPart, gain, unit, when, cost, times, maxWait, ahead, strict, keepLimit, following = read(ASK, plan, at)
    k, at = givenKey or k, following
    local b, rule, now = target(k, field, cap, capPart, gain, unit, when)
    valid = valid and b and not (strict == 1 and b.rule and now < b.stamp)
    asks[i] = { k = k, rule = rule, now = now, cost = cost, times = times, maxWait = maxWait, ahead = ahead, keepLimit = keepLimit == 1 }
  end
  if not valid then return at end

  local waits = {}
  for i, ask in ipairs(asks) do
    local b = buckets[ask.k]
    waits[i] = quote(b, ask)
    granted = granted and waits[i]
    -- A mere refill need not be stored, unless callers keep their own time.
    if ask.rule.own or storedField[ask.k] and storedField[ask.k] ~= b.rule.field then changed[ask.k] = true end
  end
  for i, ask in ipairs(asks) do
    if granted and ask.cost > 0 then
      grant(buckets[ask.k], ask, waits[i])
      changed[ask.k] = true
    end
  end
  return at
end

local function amend(b, rule, now, kind, ...)
  open(b, rule, now)
  if kind == CHARGE then
    charge(b, rule, ..., 0, -MAX_DEBT)
  elseif kind == PAUSE then
    b.pause = max(b.pause, (...))
  elseif kind == CANCEL then
    cancel(b, rule, ...)
  else
    bill(b, rule, ...)
  end
end

for k, askAt in pairs(unusual or {}) do take(askAt, 1, k) end
while at <= #plan do
  local kind, count = plan:byte(at, at + 1)
  if kind == TAKE then
    at = take(at + 2, count)
  else
    local k, field, cap, capPart, gain, unit, when, following = read(TARGET, plan, at + 2)
    local b, rule, now = target(k, field, cap, capPart, gain, unit, when)
    at = following + 7 * count
    if b and kind == RESET then
      b.rule, changed[k] = nil, true
    elseif b and kind ~= PEEK then
      amend(b, rule, now, kind, read(CHANGES[kind], plan, following))
      changed[k] = true
    end
  end
end

for k in pairs(changed) do store(k, buckets[k]) end
return table.concat(reply)
