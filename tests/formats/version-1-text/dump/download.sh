# fetch the dump
